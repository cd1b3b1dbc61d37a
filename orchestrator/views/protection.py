"""What guarded the sites' data in a run, in sentences."""

from orchestrator.storage.contents import Results
from orchestrator.support.formatting import sites_named
from orchestrator.support.privacy_text import noise_line, not_covered, spent_line


def safeguards(results: Results) -> list[str]:
    """Those that the run had. The live view shows these."""
    return [*_locks(results), *_sums(results), *_privacy(results)]


def gaps(results: Results) -> list[str]:
    """Those that it lacked. A report's reader cannot be expected to know that they exist."""
    sentences = []
    if not any(site.get("locked") for site in results.info.get("sites", ())):
        sentences.append("No site was locked, so each ran whatever it was sent.")
    if not (_sums(results) or results.is_pooled or results.is_alone):
        sentences.append("Sums were not secure, so the orchestrator saw each site's update.")
    if not _privacy(results):
        sentences.append(
            "There was no differential privacy, so nothing bounds what the model reveals about "
            "a sample."
        )
    return sentences


def _sums(results: Results) -> list[str]:
    if not results.info.get("secure_sum"):
        return []
    sentences = [
        "Sums are secure, so updates, losses and metrics are known only as totals, not by site."
    ]
    if len(results.training_sites) < 3:
        sentences.append("With two sites, each can work out the other's update from the total.")
    return sentences


def _privacy(results: Results) -> list[str]:
    spent, uncovered = spent_line(results.info), not_covered(results.info)
    if spent is None:
        return []
    sentences = [f"Differential privacy spent: {spent}."]
    if noise := noise_line(results.history):
        sentences.append(noise)
    if uncovered:
        sentences.append(f"It does not cover: {'; '.join(uncovered)}.")
    return sentences


def _locks(results: Results) -> list[str]:
    sites = results.info.get("sites", ())
    locked = [site["name"] for site in sites if site.get("locked")]
    unlocked = [site["name"] for site in sites if not site.get("locked")]
    if not locked or "settings" not in results.info:  # before that, none may have approved it
        return []
    if not unlocked:
        return ["Every site is locked to the study that it approved."]
    return [f"Locked to an approved study: {sites_named(locked)}. Open: {sites_named(unlocked)}."]
