"""Short notebooks for the batch row. As a script, it runs them with plain nbclient, two at a time."""

import asyncio
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

CELLS = (
    "import numpy as np\nimport pandas as pd\nimport matplotlib.pyplot as plt",
    "rng = np.random.default_rng({seed})\n"
    "sales = pd.DataFrame({{'shop': rng.integers(0, 8, 2000), 'amount': rng.gamma(2, 20, 2000)}})",
    "totals = sales.groupby('shop').amount.agg(['sum', 'mean'])\ntotals",
    "plt.plot(totals['sum'])\nplt.show()",
)


def write(folder, count):
    folder.mkdir()
    for seed in range(count):
        cells = [nbformat.v4.new_code_cell(code.format(seed=seed)) for code in CELLS]
        nbformat.write(nbformat.v4.new_notebook(cells=cells), folder / f"{seed}.ipynb")


async def run_plain(paths, results):
    async def work():
        for path in paths:
            notebook = nbformat.read(path, 4)
            await NotebookClient(notebook, kernel_name="python3").async_execute(cwd=str(path.parent))
            nbformat.write(notebook, results / path.name)

    results.mkdir(exist_ok=True)
    await asyncio.gather(work(), work())


if __name__ == "__main__":
    asyncio.run(run_plain(Path(sys.argv[1]).glob("*.ipynb"), Path(sys.argv[2])))
