from concurrent.futures import ThreadPoolExecutor

from orchestrator import Site


def taking_turns(parts):
    """Sites on one thread. On several, they would draw from torch's generator in any order."""
    executor = ThreadPoolExecutor(1)
    return [Site(f"site{n}", part, executor=executor) for n, part in enumerate(parts)]
