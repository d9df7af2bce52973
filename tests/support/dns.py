import json
import os

SITECUSTOMIZE = """
import json, pathlib, socket

def getaddrinfo(host, port, *args, real=socket.getaddrinfo, **kwargs):
    if not (isinstance(host, str) and host[-1:].isalpha() and host != "localhost"):
        return real(host, port, *args, **kwargs)
    addresses = json.loads(pathlib.Path(__file__).with_name("records.json").read_text()).get(host)
    if not addresses:
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
    return [record for address in addresses for record in real(address, port, *args, **kwargs)]

socket.getaddrinfo = getaddrinfo
"""


class FakeDns:
    """Answers every look-up of a name, in processes that are started with `environment`."""

    def __init__(self, folder):
        self._file, self._records = folder / "records.json", {}
        self._file.write_text("{}")
        (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)
        self.environment = {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
        }

    def set(self, name, *addresses):
        self._records[name] = addresses
        draft = self._file.with_suffix(".new")
        draft.write_text(json.dumps(self._records))
        draft.replace(self._file)
