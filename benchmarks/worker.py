"""The process in which one measurement runs."""

from lowtide.bench.worker import serve

from .contenders import set_up
from .workloads import load


def main() -> None:
    loaded = []

    def load_and_keep(name):
        loaded.append(load(name))
        return loaded[0]

    def set_up_and_compile(model, blocks, contender):
        set_up(model, blocks, contender)
        if contender[0] == "activation_memory_budget":  # the compiler's own time and memory are no part of a step
            loaded[0].step(model)

    serve(load_and_keep, set_up_and_compile)


if __name__ == "__main__":
    main()
