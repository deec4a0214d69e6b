"""The magic that looks for a bad device."""

from IPython.core.magic import line_magic, no_var_expand

from nbddp.health.check import check
from nbddp.health.report import Report
from nbddp.jupyter.arguments import Parser
from nbddp.jupyter.session import Session


def add_check_options(parser: Parser) -> Parser:
    """Those that ``nbddp check`` has too."""
    parser.add_argument("--test-kind", metavar="KIND", help="simple_forward, or ddp (the default), which adds links")
    parser.add_argument("--duration", metavar="TIME", help="repeat the tests for so long, as 90, 10m or 1:30:00")
    parser.add_argument("--job-timeout", metavar="TIME", help="the longest wait for an answer or in a queue (150 s)")
    parser.add_argument("--output-folder", metavar="DIR", help="where to save the report")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    return parser


class CheckMagic(Session):
    """``%ddp_check``."""

    @no_var_expand
    @line_magic
    def ddp_check(self, line: str) -> Report:
        """Test each rank's device and the links between them, and name those that are wrong, broken, silent or slow.

            report = %ddp_check --duration 10m

        --test-kind K         simple_forward tests each device alone; ddp, the default, also tests links
        --duration T          repeat the tests for so long, as a burn-in
        --job-timeout T       the longest wait for a rank's answer (150 s)
        --output-folder DIR   save the report there
        --json                print the report as JSON

        The ranks' variables and random state are left alone. The report has .devices, .links, .faults and .exclude.
        """
        options = self._parse(add_check_options(Parser("%ddp_check")), line)
        as_json = options.pop("json", False)
        report = check(self._cluster(), **options)
        if as_json:
            print(report.to_json())
        return report
