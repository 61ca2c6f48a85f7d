from sgl_prebuilt.recording.context import Context


def prepare(context: Context) -> dict[str, str]:
    return {}


def start(context: Context) -> None:
    return
