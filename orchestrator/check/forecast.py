"""What a privacy budget will cost a site, in words."""

from typing import Annotated

from pydantic import Field

from endpoint_functions.wire.messages import Count
from endpoint_functions.wire.replies import ReplyModel
from orchestrator.check.row import Row
from orchestrator.session.session import Session
from orchestrator.support.formatting import counted
from orchestrator.support.privacy_text import rounded_up
from orchestrator.training.privacy import budget_advice

Figure = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Forecast(ReplyModel, frozen=True):
    """A site's `privacy.accountant.Forecast`, as it arrives."""

    noise: Figure | None
    spent: Figure
    epsilon: Figure
    fits: Count


def explain(forecast: Forecast, row: Row, session: Session) -> None:
    privacy, plan = session.privacy, session.privacy_plan
    if privacy is None or plan is None:
        return
    row.noise, row.epsilon = forecast.noise, forecast.epsilon
    before = f", with the {rounded_up(forecast.spent)} already spent" if forecast.spent else ""
    if forecast.noise is None or not forecast.fits:
        advice = budget_advice(row.locked)
        row.problems.append(f"its privacy budget does not pay for one round{before}. {advice}")
        return
    who = "its smallest client" if row.clients > 1 else "it"
    row.leaves.append(
        f"Updates leave with noise of {forecast.noise:.3g} times the clip. In "
        f"{counted(forecast.fits, 'round')}, {who} reaches an epsilon of "
        f"{rounded_up(forecast.epsilon)} for each {privacy.unit}{before}."
    )
    if not row.locked and any("variance" in sentence for sentence in row.leaves):
        row.leaves.append("Those means and variances are of its held-out samples alone.")
    if forecast.fits < plan.fits:
        row.warnings.append(
            f"its privacy budget ends the run after {forecast.fits:,} of {plan.fits:,} rounds. "
            "Give more noise, or leave noise out to have it derived"
        )
    if privacy.unit != "client" and privacy.delta * (row.samples or 0) / row.clients >= 1:
        row.warnings.append(
            f"a delta of {privacy.delta:g} is over one in its samples, which would allow a whole "
            "one to leak. Lower delta"
        )
