"""Writes the grids of GGUF's IQ types as C++: write_grids.py TYPE... > src/checkpoint/FILE.h

The grids are facts of the format. Their values come from the `gguf` package (MIT licence).
"""

import sys

import gguf


def table(name: str) -> str:
    kind = getattr(gguf.quants, name)
    kind.init_grid()
    levels = [int(level) for level in kind.grid_map]
    bits = (len(levels) - 1).bit_length()
    grid = kind.grid.reshape(kind.grid_shape).astype(int).tolist()
    rows = [sum(levels.index(value) << bits * i for i, value in enumerate(row)) for row in grid]
    identifier = "k" + name.title().replace("_", "") + "Grid"
    shape = f"{len(rows)}, {len(grid[0])}, {bits}"
    return (
        f"inline constexpr Grid<{shape}> {identifier}{{{{{', '.join(map(str, levels))}}}, "
        f"{{{', '.join(f'{row:#06x}' for row in rows)}}}}};\n"
    )


def main() -> None:
    print(f"// Written by tools/write_grids.py {' '.join(sys.argv[1:])}, from the `gguf` package.")
    print('#pragma once\n\n#include "checkpoint/grid.h"\n\nnamespace moerun {\n')
    for name in sys.argv[1:]:
        print(table(name))
    print("}  // namespace moerun")


if __name__ == "__main__":
    main()
