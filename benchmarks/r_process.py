"""An R subprocess for the baselines that exist only in R. Arrays travel through files, outside the timing."""

import functools
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import scipy.sparse as sp
from threadpoolctl import threadpool_info

RSCRIPT, GLASSO_RSCRIPT = ".venv-r/bin/Rscript", ".venv-glassofast/bin/Rscript"
_SERVER = """
input <- file("stdin", "r")
while (length(line <- readLines(input, 1))) {
  cat(tryCatch({ suppressMessages(suppressWarnings(eval(parse(text = line)))); "\nstatus: ok" },
               error = function(e) paste("\nstatus:", gsub("\n", " ", conditionMessage(e)))), "\n", sep = "")
  flush(stdout())
}
"""


class RProcess:
    def __init__(self, rscript, thread_count):
        self._directory, self._job = tempfile.TemporaryDirectory(), None
        self._path, script = Path(self._directory.name, "array"), Path(self._directory.name, "server.R")
        script.write_text(_SERVER)
        command = ["env", f"OPENBLAS_NUM_THREADS={thread_count}", rscript, script]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def run_code(self, code):
        try:
            print(code, file=self._process.stdin, flush=True)
            status = next((line[8:].strip() for line in self._process.stdout if line.startswith("status: ")), "exited")
        except TimeoutError:  # R is still computing.
            self._process.kill()
            _start_process.cache_clear()
            raise
        if status != "ok":
            raise RuntimeError(f"R: {status}")

    def load_job(self, job, setup_code, get_arrays):
        """Assign the arrays of ``job`` and run ``setup_code``, unless R already holds that job."""
        if job is not self._job:
            for name, array in get_arrays(job).items():
                self._assign_array(name, array)
            self.run_code(setup_code)
            self._job = job

    def _assign_array(self, name, array):
        if sp.issparse(array):
            entries = sp.coo_array(array)
            self._assign_array("e", np.c_[entries.row + 1, entries.col + 1, entries.data])
            return self.run_code(f"{name} <- Matrix::sparseMatrix(e[, 1], e[, 2], x = e[, 3], dims = c{array.shape})")
        array = np.asarray(array, float)
        array.T.tofile(self._path)
        self.run_code(f'{name} <- readBin("{self._path}", "double", {array.size})')
        return self.run_code(f"dim({name}) <- c{array.shape}") if array.ndim == 2 else None

    def fetch_matrix(self, expression):
        self.run_code(f'value <- as.matrix({expression}); writeBin(as.double(c(dim(value), value)), "{self._path}")')
        values = np.fromfile(self._path)
        return values[2:].reshape(values[:2].astype(int), order="F")


_start_process = functools.cache(RProcess)


def prepare_r_job(job, setup_code, get_arrays, rscript=RSCRIPT):
    """The `prepare` step of an adapter: return the job and a process that holds it, at the worker's thread count."""
    thread_count = max(library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas")
    process = _start_process(rscript, thread_count)
    process.load_job(job, setup_code, get_arrays)
    return job, process
