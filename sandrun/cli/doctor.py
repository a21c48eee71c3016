from sandrun.cli.exits import FAILED, SECRETS, SUCCEEDED


def doctor() -> int:
    """Check the agent CLIs, git and the sandbox, and list open breakers. No model is called.

    It exits 1 only if bash or the folder for records is unusable. It does not check that a CLI is logged in.

    \b
    Example:
      sandrun doctor
    """
    from sandrun.engine.admission.breaker import open_breakers
    from sandrun.maintenance.doctor import check_machine
    from sandrun.records.store import home_folder
    from sandrun.report.doctor import put_breakers, put_findings

    findings = check_machine()
    put_findings(findings, SECRETS)
    put_breakers(open_breakers(home_folder()), SECRETS)
    return FAILED if any(finding.is_essential for finding in findings) else SUCCEEDED
