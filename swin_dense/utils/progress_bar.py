"""The progress bar of every command."""

from tqdm import std


class ProgressBar(std.tqdm):
    """tqdm with its thread lock only.

    The default lock adds a multiprocessing semaphore. Under Python 3.14's `forkserver` default,
    that sets the process's start method and starts a resource tracker, which can report the
    semaphore as leaked at exit.
    """


ProgressBar.set_lock(std.TqdmDefaultWriteLock.th_lock)
