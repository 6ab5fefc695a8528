"""What is needed to refuse a setting. It imports nothing, so that `--help` is quick."""


class SettingError(ValueError):
    """A run that cannot run as asked. The message is one line, and names the cause."""


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:200]
