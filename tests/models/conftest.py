import pytest


@pytest.fixture
def report(request):
    """Takes an `Accuracy` or a `MatmulCount`, for the table that ends the run."""

    def add(result):
        matmuls = getattr(result, "matmuls", result)
        errors = getattr(result, "errors", {}).values()
        ratios = [error.compiled / error.eager for error in errors if error.eager]
        worst = f"{max(ratios):.2f}" if ratios else "-"
        request.node.user_properties.append(("accuracy", f"{matmuls.share:7.1%} {matmuls.launches:8} {worst:>13}"))
        return result

    return add


def pytest_terminal_summary(terminalreporter):
    rows = [
        f"{row}  {test.head_line}"
        for test in terminalreporter.getreports("passed")
        for name, row in test.user_properties
        if name == "accuracy"
    ]
    if rows:
        terminalreporter.section("model accuracy")
        for line in ("  share launches error / eager", *rows):
            terminalreporter.line(line)
