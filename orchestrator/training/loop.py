"""The one loop: send, collect, step, evaluate, checkpoint."""

import time
from dataclasses import replace

from endpoint_functions.wire.messages import Json
from orchestrator.session.session import Session
from orchestrator.shipping import fingerprint
from orchestrator.storage.folder import RunFolder
from orchestrator.storage.state import State
from orchestrator.support.formatting import counted, title
from orchestrator.support.progress import Best, Progress, log
from orchestrator.training.config import RunConfig
from orchestrator.training.evaluation import Evaluator
from orchestrator.training.record import add_evaluation, record_of
from orchestrator.training.round import OpenRound
from orchestrator.training.spending import Spending

WARNED_EVENTS = ("notice", "stale")


def train_rounds(
    config: RunConfig,
    session: Session,
    folder: RunFolder,
    evaluator: Evaluator,
    spending: Spending,
    progress: Progress,
) -> bool:
    """Train until the last round. False if `on_round`, `patience` or a budget ended it earlier."""
    warned: set[str] = set()
    state = folder.state
    assert state is not None
    following: OpenRound | None = None
    progress.best = _best_of(state)
    while state.round < config.rounds and not _is_out_of_patience(config, state):
        started = time.monotonic()
        current = following or OpenRound(config, session, folder, state.round + 1).send()
        _commit(session, folder)  # the last round's checkpoint is written while this one trains
        if spent := spending.collect(current):
            progress.stopped_because, following = spent, None
            break
        state = current.step()
        evaluating = evaluator.send(current, state)
        following = _begin_early(config, session, folder, state) if evaluating else None
        evaluation = evaluator.finish(current, state, evaluating)
        record = record_of(current, evaluation, seconds=time.monotonic() - started)
        spending.add_to(record)
        del current  # it holds the algorithm's state in memory
        state = _with_best(state, record, evaluator.watched, complete=evaluation.complete)
        _warn_once(record, warned)
        folder.stage(state, record)
        progress.history.append(record)
        progress.best = _best_of(state)
        if config.on_round:
            _commit(session, folder)  # the callback may look at the folder, or end the process
            before = following and fingerprint([config.algorithm, config.schedule])
            if _is_true(config.on_round(record)):
                progress.stopped_because = "on_round returned True"
                break
            if following and (now := fingerprint([config.algorithm, config.schedule])) != before:
                following.discard()
                following = None
                session.revise(now)
    if _is_out_of_patience(config, state):
        progress.stopped_because = (
            f"the {title(str(state.best_metric))} had not improved in "
            f"{counted(state.since_best, 'evaluation')} (patience={config.patience})"
        )
    if following:
        following.discard()
    if 0 < state.round < config.rounds:
        last, record = OpenRound(config, session, folder, state.round), progress.history[-1]
        if (late := evaluator.catch_up(last, state, record)) and late.metrics:
            add_evaluation(record, late)
            folder.amend(record)
    return state.round == config.rounds


def _best_of(state: State) -> Best | None:
    return None if state.best is None else Best(state.best_round, state.best_metric)


def _is_out_of_patience(config: RunConfig, state: State) -> bool:
    return bool(config.patience and state.since_best >= config.patience)


def _begin_early(
    config: RunConfig, session: Session, folder: RunFolder, state: State
) -> OpenRound | None:
    """Send the next round behind this one's evaluation, where that saves time."""
    if config.schedule.asynchronous or state.round == config.rounds:
        return None
    if config.privacy and (config.on_round or config.patience):  # a discarded round is paid for
        return None
    if session.has_endpoints:
        # Both then share a request, of which the service takes few. A callback can steer the
        # user's own algorithm or schedule unseen, so those wait for it.
        built_in = _is_built_in(config.algorithm) and _is_built_in(config.schedule)
        is_worthwhile = built_in or not config.on_round
    else:
        # Local workers then do not idle. That gains too little to risk training for nothing.
        is_worthwhile = session.all_local and not (config.on_round or config.patience)
    if not is_worthwhile:
        return None
    try:
        return OpenRound(config, session, folder, state.round + 1, state).send()
    except Exception:  # it will come again in its own time, once this round is saved
        return None


def _is_built_in(part: object) -> bool:
    return type(part).__module__.startswith("orchestrator.")


def _commit(session: Session, folder: RunFolder) -> None:
    folder.commit()
    folder.sweep(in_use=session.blobs_in_use())
    session.sweep_inbox()


def _with_best(state: State, record: Json, metric: str | None, *, complete: bool) -> State:
    """Track the lowest value of the loss that `patience` watches."""
    if metric != state.best_metric:  # a resumed run may watch another loss, or none
        state = replace(
            state, best=None, best_round=0, best_loss=None, best_metric=metric, since_best=0
        )
    if metric is None or metric not in record or (metric != "train_loss" and not complete):
        return state
    loss = record[metric]
    if loss is not None and (state.best_loss is None or loss < state.best_loss):
        return replace(
            state, best=state.model, best_round=state.round, best_loss=loss, since_best=0
        )
    return state if state.best is None else replace(state, since_best=state.since_best + 1)


def _warn_once(record: Json, warned: set[str]) -> None:
    for event in record["events"]:
        if event["kind"] in WARNED_EVENTS and event["message"] not in warned:
            warned.add(event["message"])
            log.warning("round %d: %s", record["round"], event["message"])


def _is_true(value: object) -> bool:
    """Loggers return all sorts of things, so only a boolean stops a run."""
    return value is True or ("bool" in str(getattr(value, "dtype", "")) and bool(value))
