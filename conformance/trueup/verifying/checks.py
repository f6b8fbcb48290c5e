"""The three checks in order. All of this runs in the process that holds the engine."""

from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from trueup.budgets.model import Formats
from trueup.errors import CannotRun
from trueup.files import at_home
from trueup.hardware import prepare_process
from trueup.harness.kernel import Breach, Declined
from trueup.leftovers import scratch_folder
from trueup.precision import STANDARD
from trueup.results import Finding, Record, Result
from trueup.stand_in import stands_in
from trueup.tiny import write_tiny
from trueup.verifying.choice_log import ChoiceLog
from trueup.verifying.drafts import judge_drafts
from trueup.verifying.driving import Driver
from trueup.verifying.end_to_end import compare
from trueup.verifying.operations import Inspection
from trueup.verifying.places import Places
from trueup.verifying.plan import TINY, Plan, Stage
from trueup.verifying.reach import unreached
from trueup.verifying.recording import Misscheduled, Recording
from trueup.verifying.rounded import rounded_model
from trueup.verifying.tower import inspect_all
from trueup.verifying.workload import Transcript, identical
from trueup_engine import Engine, EngineError, StepTrace, Trace
from trueup_engine.backends import OWN_KERNELS, default_backend
from trueup_engine.kernels import interpreter
from trueup_engine.options import choose_device
from trueup_engine.small_files import read_json
from trueup_reference import ModelError, load_model

Stages = Generator[Stage, None, None]


def verify_here(plan: Plan, make_engine: Callable[..., Engine] = Engine) -> Result:
    """In this process, so nothing guards against a crash or a hang. `make_engine` is called like `Engine`."""
    with scratch_folder() as scratch:
        *_, (_, result) = progress(plan, scratch, make_engine)
    return result


def prepared_progress(plan: Plan, scratch: Path) -> Iterator[tuple[Stage | None, Result]]:
    """`progress`, in a process that is this plan's alone."""
    yield from progress(replace(plan, device=prepare_process(plan.device or choose_device(None).type)), scratch)


def progress(
    plan: Plan, scratch: Path, make_engine: Callable[..., Engine] = Engine
) -> Iterator[tuple[Stage | None, Result]]:
    """Yields each stage before it starts, with the result so far, and at the end None with the verdict."""
    result = plan.blank_result()
    stage = Stage("loading")
    try:
        device = choose_device(plan.device)
        plan = replace(plan, device=str(device), backend=plan.backend or default_backend(device))
        if stands_in(plan.backend, plan.device):
            plan = replace(plan, dtype=plan.dtype or "bf16")  # a CPU's default, fp32, is not an NPU's
        driver = Driver.of(plan, _checkpoint(plan, scratch), make_engine)
        for stage in _Checks(driver, scratch, result).run():
            _label_emulation(result, plan)  # a crash leaves the result as it is here
            yield stage, result
    except Declined as error:
        advice = "; --dtype chooses another" if result.dtype == "fp32" else ""
        result.reason = f"declined{result.dtype and f' in {result.dtype}'}: {error}{advice}"
    except Breach as breach:
        result.findings.append(Finding(f"In {stage.activity}, the engine {breach}.", breach.kind, detail=breach.detail))
    except (EngineError, ModelError) as error:
        raise CannotRun(str(error)) from None
    _label_emulation(result, plan)
    result.conclude()
    yield None, result


def _label_emulation(result: Result, plan: Plan) -> None:
    # The process may have served another backend before.
    if (interpreter.has_run() and plan.backend != "torch") or stands_in(plan.backend, plan.device):
        result.ran = "emulated"


def _checkpoint(plan: Plan, scratch: Path) -> str | Path:
    if plan.model.startswith(TINY):
        return write_tiny(plan.model.removeprefix(TINY).lower(), scratch / "model", plan.seed)
    folder = Path(plan.directory, at_home(plan.model))
    return folder if plan.model and folder.exists() else plan.model


def _call_each(callbacks: Iterable[Callable[[StepTrace], None]], trace: StepTrace) -> None:
    for callback in callbacks:
        callback(trace)


class _Checks:
    def __init__(self, driver: Driver, scratch: Path, result: Result) -> None:
        self.driver, self.scratch, self.result = driver, scratch, result
        self.choices = ChoiceLog()  # of the first run, which shows whether the model makes any

    def run(self) -> Stages:
        """No engine is open while the reference runs."""
        driver, result = self.driver, self.result
        yield Stage("loading the model")
        with driver.open(driver.plan.dtype, driver.plan.kv_dtype) as engine:
            self.folder, self.spec, formats = engine.folder, engine.spec, driver.formats(engine)
            self._describe(engine, formats)
            dump = Trace.to_folder(self.scratch / "trace").callback
            engine.trace = Trace(partial(_call_each, (dump, self.choices)))
            traced = yield from driver.send(engine, "the traced run")
            if driver.plan.backend != "torch" and engine.ranks_interpreted:
                result.ran = "emulated"
            # A trace cannot look inside a CUDA graph. The run above has captured them all, and this one replays them.
            plain = yield from self._send_untraced(driver, engine, "the untraced run")
        del engine
        if not any(each.cached for each in plain.values()):
            result.notes.append("no request got a prefix from the cache")

        yield Stage("(b) judging each operation")
        if inspection := self._inspect(traced, self.scratch / "trace", formats):
            self._add(inspection.records(), inspection.findings(), inspection.sensitivity())
            result.by_layer = inspection.by_layer()
        del inspection
        del traced
        if formats.dtype == formats.kv_dtype == "fp32":
            yield from self._compare("(a, c)", plain, formats)
        else:
            yield from self._compare("(c)", plain, formats)
            del plain
            yield from self._in_float32()
        if self._unlocated:
            result.notes.append(
                "every operation passed (b), so look at what a trace cannot see: a replayed graph,"
                " or the way from the head to the request"
            )

    @property
    def _unlocated(self) -> bool:
        first = [finding.case for finding in self.result.findings[:1]]
        return any(not case.startswith("(b)") and not case.endswith(" draft") for case in first)

    def _describe(self, engine: Engine, formats: Formats) -> None:
        result = self.result
        result.hardware, result.ran, result.precision = engine.device.type, "device", tuple(sorted(formats.precision))
        result.dtype = formats.dtype if formats.kv_dtype == formats.dtype else f"{formats.dtype}+{formats.kv_dtype}"
        longest = self.driver.longest_prompt(engine)
        settings = [f"backend {self.driver.plan.backend}", engine.graphs or "no graphs"]
        settings += [f"layout {engine.layout} over {engine.transport}"] * bool(engine.transport)
        for layer, reason in engine.fallbacks.items():
            result.records.append(Record(f"layer {layer}", "declined", note=f"a layer ran on torch instead: {reason}"))
        result.notes.append(f"{', '.join(settings)}, prompts of up to {longest:,} tokens")
        result.notes += unreached(engine.spec, read_json(engine.folder / "config.json"), longest)

    def _send_untraced(
        self, driver: Driver, engine: Engine, activity: str
    ) -> Generator[Stage, None, dict[int, Transcript]]:
        """Its discrete choices come from a traced twin, which runs afterwards so as to leave it nothing in memory.

        The twin has the same tokens and batches, so it chooses alike if the kernels are repeatable. Its logits may
        still differ, since a graph pads the head's rows too. Then both runs are repeated, and must each give
        the same bits again.
        """
        engine.trace, send = None, partial(driver.send, engine, activity, as_traced=bool(self.choices))
        plain = yield from send()
        if not self.choices:
            return plain
        log = ChoiceLog()
        engine.trace = Trace(log)
        twin = yield from send()
        repeatable = [each.tokens for each in twin.values()] == [each.tokens for each in plain.values()]
        for trace, first in () if identical(twin, plain) else ((Trace(ChoiceLog()), twin), (None, plain)):
            engine.trace = trace
            repeatable = repeatable and identical(first, (yield from send()))
        if not repeatable:
            self.result.notes.append(f"{activity} is not repeatable bit for bit, so its discrete choices are unknown")
            return plain
        tokens, places = {key: each.tokens for key, each in twin.items()}, Places(load_model(self.folder), self.spec)
        pairs = zip(plain.items(), twin, strict=True)
        return {key: log.attached(each, request, tokens, places) for (key, each), request in pairs}

    def _inspect(self, transcripts: dict[int, Transcript], trace: Path, formats: Formats) -> Inspection | None:
        try:
            recording = Recording(trace, transcripts)
        except Misscheduled as error:
            self.result.findings.insert(0, Finding(f"scheduling: {error}.", case="(b) scheduling"))
            return None
        return inspect_all(rounded_model(self.folder, formats.dtype), self.spec, recording, transcripts, formats, trace)

    def _compare(self, check: str, transcripts: dict[int, Transcript], formats: Formats) -> Stages:
        yield Stage(f"{check} running the reference, exactly and with the rounding of {formats}")
        model = rounded_model(self.folder, formats.dtype)
        comparison = compare(check, model, list(transcripts.values()), formats, self.driver.plan.seed)
        self._add(comparison.records(), comparison.findings(), comparison.sensitivity())
        for judged in judge_drafts(check, model, list(transcripts.values()), formats, self.driver.plan.seed):
            self._add(*judged)

    def _in_float32(self) -> Stages:
        """Check (a). Many kernels exist only in 16 bits, and others' refuse float32 with any exception they like."""
        own = replace(self.driver, model=self.folder)
        ours = own.backend in OWN_KERNELS
        drivers = [own] if own.backend == "torch" else [own, replace(own, backend="torch", precision=STANDARD)]
        reasons: list[str] = []
        for driver in drivers:
            try:
                transcripts, formats = yield from self._send_in_float32(driver)
            except (Declined, Breach) as refusal:
                if isinstance(refusal, Breach) and (ours or reasons):
                    raise
                reasons.append(str(refusal))
                continue
            if reasons:
                self.result.notes.append(f"(a) ran on the torch backend, as this one cannot run fp32: {reasons[0]}")
            yield from self._compare("(a)", transcripts, formats)
            if self._unlocated:
                yield from self._locate_in_float32(driver)
            return
        self.result.records.append(Record("(a)", "declined", note=f"(a) could not run in fp32: {reasons[-1]}"))

    def _locate_in_float32(self, driver: Driver) -> Stages:
        """A fault that hides below one operation's rounding in 16 bits, such as a wrong eps, shows in 32."""
        trace, result = self.scratch / "fp32-trace", self.result
        transcripts, formats = yield from self._send_in_float32(driver, Trace.to_folder(trace))
        yield Stage("(b) judging each operation in fp32")
        if (inspection := self._inspect(transcripts, trace, formats)) and (findings := inspection.findings()):
            result.findings[:0] = findings
            result.by_layer = list(map(max, result.by_layer, inspection.by_layer()))
            result.notes.append("the wrong operation was found by repeating (b) in fp32")

    def _send_in_float32(
        self, driver: Driver, trace: Trace | None = None
    ) -> Generator[Stage, None, tuple[dict[int, Transcript], Formats]]:
        yield Stage("loading the model in fp32")
        with driver.open("fp32", "fp32") as engine:
            engine.trace = trace
            send = Driver.send if trace else self._send_untraced
            return (yield from send(driver, engine, "the fp32 run")), driver.formats(engine)

    def _add(self, records: list[Record], findings: list[Finding], sensitivity: str) -> None:
        self.result.records += records
        self.result.findings += findings
        self.result.notes.append(sensitivity)
