"""python -m jax_course.doctor: run a script as Python would, and report its silent faults."""

import argparse
import importlib.util
import json
import os
import runpy
import sys
import traceback
from contextlib import ExitStack
from pathlib import Path

from jax_course.doctor import explain
from jax_course.doctor.importing import after_importing
from jax_course.doctor.report import Enough, Notes, Report
from jax_course.doctor.user_code import COURSE, claiming


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m jax_course.doctor",
        usage="%(prog)s [--json FILE] [--calls N] (SCRIPT | -m MODULE) [ARGUMENTS ...]",
        description="Run a script, and report the faults that raise no error.",
        epilog="Exit status: 0 no finding, 1 a finding, 2 the script or the examination failed.",
        allow_abbrev=False,
    )
    parser.add_argument("--json", metavar="FILE", type=os.path.abspath, help="also write it here")
    parser.add_argument("--calls", metavar="N", type=int, help="stop after N calls of one function")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a script, and its arguments")
    options = parser.parse_args()
    options.argv = [*(options.module or ()), *options.script]
    if not options.argv:
        parser.error("name a script, or a module after -m")
    if not options.module and not os.path.exists(options.argv[0]):
        parser.error(f"there is no file {options.argv[0]!r}")
    if not options.module and options.argv[0].endswith(".ipynb"):
        parser.error("in a notebook, put %%doctor on the first line of a cell")
    if options.calls is not None and options.calls < 1:
        parser.error("--calls needs a number from 1 up")
    if options.json and (os.path.isdir(options.json) or not Path(options.json).parent.is_dir()):
        parser.error(f"--json needs a file in a folder that exists, and got {options.json!r}")
    if options.json and options.json.endswith(".py"):
        parser.error(f"--json would write over {options.json!r}. Name the report, then the script")
    return options


def _run(name: str, is_a_module: bool, stack: ExitStack) -> None:
    if is_a_module:
        spec = importlib.util.find_spec(name.partition(".")[0])
        stack.enter_context(claiming(getattr(spec, "origin", None) or ""))
        runpy.run_module(name, run_name="__main__", alter_sys=True)
    else:
        stack.enter_context(claiming(os.path.abspath(name)))
        sys.path[: 0 if sys.flags.safe_path else 1] = [os.path.dirname(os.path.realpath(name))]
        runpy.run_path(os.path.abspath(name), run_name="__main__")


def _has_failed(error: BaseException) -> bool:
    """Say what Python would say of the way that the script ended, without the doctor's frames."""
    cause: BaseException | None = error
    while cause:  # a library may fail in turn, when it is interrupted
        if isinstance(cause, Enough | KeyboardInterrupt):
            return False
        cause = cause.__context__
    if isinstance(error, SystemExit):
        if not isinstance(error.code, int | None):
            print(error.code, file=sys.stderr)
        return error.code not in (0, None)
    shown = traceback.TracebackException.from_exception(error)
    shown.stack[:] = [f for f in shown.stack if not f.filename.startswith((COURSE, "<frozen run"))]
    print("".join(shown.format()), end="", file=sys.stderr)
    if explanation := explain(error):
        print(f"\n{explanation}", file=sys.stderr)
    return True


def _as_json(report: Report) -> str:
    fields = ("kind", "filename", "lineno", "evidence")
    plain = lambda remarks: [{name: getattr(each, name) for name in fields} for each in remarks]
    lists = {name: getattr(report, name) for name in ("not_examined", "failures", "checked")}
    return json.dumps({"findings": plain(report), "facts": plain(report.facts), **lists}, indent=2)


def main() -> int:
    options, notes, stderr = _options(), Notes(), sys.stderr
    sys.argv[:] = options.argv
    with ExitStack() as stack:

        def watch(_: object) -> None:
            from jax_course.doctor.watching.intercept import watching

            stack.enter_context(watching(notes, options.calls, stderr))

        stack.enter_context(after_importing("jax", watch))
        try:
            _run(options.argv[0], bool(options.module), stack)
        except BaseException as error:
            if _has_failed(error):
                notes.fail("the script failed", "What would have come after the script's error.")
    if "jax" not in sys.modules and not notes.failures:
        notes.fail("no values were examined", "Anything, since the script did not import JAX.")
    report = notes.report(os.path.basename(options.argv[0]))
    sys.__stdout__ and sys.__stdout__.flush()
    print(f"\n{report}", file=stderr)
    if options.json:
        Path(options.json).write_text(_as_json(report) + "\n", encoding="utf-8")
    if "the script failed" in report.failures or (report.failures and not report.findings):
        return 2
    return 1 if report.findings else 0


if __name__ == "__main__":
    sys.exit(main())
