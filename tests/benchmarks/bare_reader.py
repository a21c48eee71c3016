"""The least that reading an agent's stream takes: bare_reader.py PROMPT LOG parses and logs each line."""

import asyncio
import json
import sys


async def main(prompt, log):
    process = await asyncio.create_subprocess_exec("claude", stdin=-1, stdout=-1)
    process.stdin.write(prompt.encode())
    process.stdin.close()
    rest = b""
    while chunk := await process.stdout.read(256 * 1024):
        log.write(chunk)
        whole, _, rest = (rest + chunk).rpartition(b"\n")
        for line in whole.decode().splitlines():
            json.loads(line)
    sys.exit(await process.wait())


with open(sys.argv[2], "wb") as log:
    asyncio.run(main(sys.argv[1], log))
