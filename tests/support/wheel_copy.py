"""A wheel to tamper with, which can keep its own digests in step."""

import base64
import hashlib
import json
import zipfile

PACK = "sgl_prebuilt/_pack/"


class WheelCopy:
    def __init__(self, path):
        self.name = path.name
        with zipfile.ZipFile(path) as archive:
            self.files = {
                name: archive.read(name) for name in archive.namelist() if name[-1] != "/"
            }
        self.version = self.name.split("-")[1]

    def path_of(self, suffix):
        (name,) = [name for name in self.files if name.endswith(suffix)]
        return name

    def replace(self, suffix, old, new):
        name = self.path_of(suffix)
        assert old in self.files[name]
        self.files[name] = self.files[name].replace(old, new)

    def edit_manifest(self, change):
        return self._edit_json("manifest.json", change)

    def edit_unit(self, kernel, target, change):
        digest = self._edit_json(f"{target}/{kernel}.json", change)
        self.edit_manifest(lambda manifest: manifest["kernels"][kernel].update({target: digest}))

    def relabel(self, version):
        """Changes the version everywhere that it is stated."""
        for suffix in ("METADATA", "_version.py", "manifest.json"):
            self.replace(f"/{suffix}", self.version.encode(), version.encode())
        self.files = {
            name.replace(self.version, version): data for name, data in self.files.items()
        }
        self.name, self.version = self.name.replace(self.version, version), version
        return self

    def save(self, folder, *, update_record=True):
        record = self.path_of("/RECORD")
        if update_record:
            lines = [
                f"{name},{_hash(data)},{len(data)}"
                for name, data in self.files.items()
                if name != record
            ]
            self.files[record] = "\n".join([*lines, f"{record},,\n"]).encode()
        folder.mkdir(exist_ok=True)
        with zipfile.ZipFile(folder / self.name, "w") as archive:
            for name, data in self.files.items():
                archive.writestr(name, data)
        return folder / self.name

    def _edit_json(self, file, change):
        fields = json.loads(self.files[self.path_of(f"/_pack/{file}")])
        change(fields)
        self.files[self.path_of(f"/_pack/{file}")] = data = json.dumps(fields).encode()
        return hashlib.sha256(data).hexdigest()


def _hash(data):
    return "sha256=" + base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
