"""Loads the probe as a Python starts. It is copied beside the probe as `sitecustomize.py`.

Every Python that the job starts runs this file, so it keeps to syntax that all of them can read.
"""

import os
import sys

_PACKAGE = "_tracker_probe"

if __name__ == "sitecustomize" and sys.version_info[0] >= 3:
    _folder = os.environ.get("TRACKER_RUN_FOLDER")
    if _folder and sys.version_info[1] >= 9:
        try:
            if "TRACKER_RELAY" in os.environ:
                _folder = __import__(_PACKAGE + ".reexec").reexec.relay(_folder)
            elif "TRACKER_SHARED_FOLDER" in os.environ and not os.path.isdir(_folder):
                _folder = os.environ["TRACKER_RUN_FOLDER"] = os.environ["TRACKER_SHARED_FOLDER"]
            __import__(_PACKAGE + ".startup").startup.install(_folder)
            sys.meta_path.insert(
                0, __import__(_PACKAGE + ".hooks.api_finder").hooks.api_finder.ApiFinder()
            )
            __import__(_PACKAGE + ".hooks.report_to").hooks.report_to.offer()
            _home = os.path.dirname(__file__)
            sys.path_importer_cache[_home] = __import__(_PACKAGE).hooks.imports.NothingElse()
        except Exception as _error:
            if sys.stderr is not None:
                sys.stderr.write("tracker: this process goes unrecorded: " + repr(_error) + "\n")

    # The sitecustomize that this one hides takes its place; `site` reports its errors as ever.
    import importlib.machinery

    _others = [entry for entry in sys.path if not os.path.isdir(os.path.join(entry, _PACKAGE))]
    _hidden = importlib.machinery.PathFinder.find_spec(__name__, _others)
    if _hidden is not None and _hidden.loader is not None:
        import importlib.util

        _module = sys.modules[__name__] = importlib.util.module_from_spec(_hidden)
        _hidden.loader.exec_module(_module)
