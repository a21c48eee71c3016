def stop() -> None:
    raise NotImplementedError
