"""Tells checks and requests where their gangs stand: each thing once, and again while it has not been applied."""

from pipeline.engine.decisions import REISSUE_AFTER
from pipeline.engine.memory import Answer, Link, Memory
from pipeline.engine.output import Output
from pipeline.model.base import Json
from pipeline.model.events import Admission, CheckState, GangNews, GangState
from pipeline.sizing.cluster.history import Clock
from pipeline.sizing.demand.groups import Gang
from pipeline.sizing.report.standing import Standing

# Longer than fleetscale waits itself. Until then Kueue does not let the Workload block a StrictFIFO queue.
RETRY_AFTER_SECONDS = 7 * 24 * 3600


class Teller:
    def __init__(self, memory: Memory, link: Link, clock: Clock, out: Output) -> None:
        self._before, self._link, self._clock, self._out = memory.answers, link, clock, out
        self.answers: dict[str, Answer] = {}

    def _answer(self, subject: str, reservation: str) -> Answer:
        answer = self.answers.get(subject) or self._before.get(subject)
        if answer is None or answer.reservation != reservation:
            answer = Answer(reservation, self._clock.now)
        self.answers[subject] = answer
        return answer

    def of_checks(self, gang: Gang) -> Answer:
        return self._answer(gang.subject, f"{gang.uid} {gang.reserved_at}")

    def _is_news(self, answer: Answer, state: str, repeats: bool = True) -> bool:
        is_due = repeats and not self._link.recording and self._clock.passed(answer.at, REISSUE_AFTER)
        if state == answer.state and not is_due:
            return False
        answer.state, answer.at = state, self._clock.now
        self._clock.passed(answer.at, REISSUE_AFTER)
        return True

    def answer_checks(self, gang: Gang, state: CheckState, standing: Standing) -> None:
        for check in gang.pending_checks if self._is_news(self.of_checks(gang), state) else ():
            event: Admission = {
                **self._out.envelope(),
                **self._out.order_fields(not self._link.recording, self._link.uid),
                "kind": "admission",
                "subject": gang.subject,
                "uid": gang.uid,
                "check": check,
                "reserved_at": gang.reserved_at,
                "state": state,
                "code": standing.code,
                "reason": standing.reason,
                "retry_after_seconds": RETRY_AFTER_SECONDS if state == "Retry" else None,
            }
            self._out.emit(event)

    def tell_checks(self, gang: Gang, state: GangState, standing: Standing) -> None:
        if self._is_news(self.of_checks(gang), f"{state} {standing.code}", repeats=state != "waiting"):
            for check in gang.retrying_checks or gang.pending_checks or gang.parked_checks:
                self._emit(gang.subject, gang.uid, check, gang.reserved_at, state, standing)

    def tell_request(self, request: Json, state: GangState, standing: Standing) -> None:
        subject, is_waiting = f"provisioningrequest/{request['key']}", state == "waiting"
        answer, repeats = (
            self._answer(subject, request["uid"]),
            not is_waiting or "Accepted" not in request["true_since"],
        )
        if self._is_news(answer, f"{state} {standing.code}" if is_waiting else state, repeats):
            self._emit(subject, request["uid"], None, None, state, standing)

    def _emit(
        self, subject: str, uid: str, check: str | None, reserved_at: str | None, state: GangState, standing: Standing
    ) -> None:
        event: GangNews = {
            **self._out.envelope(),
            **self._out.order_fields(not self._link.recording, self._link.uid),
            "kind": "gang",
            "subject": subject,
            "uid": uid,
            "check": check,
            "reserved_at": reserved_at,
            "state": state,
            "code": standing.code,
            "reason": standing.reason,
        }
        self._out.emit(event)
