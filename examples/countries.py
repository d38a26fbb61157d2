"""Cluster countries by death and recovery rate: python examples/countries.py [FILE]

The file needs the columns TotalCases, TotalDeaths and TotalRecovered. The default is a table of
synthetic data.
"""

import sys
from pathlib import Path

import xpcluster as xc

path = sys.argv[1] if sys.argv[1:] else Path(__file__).parent / "data" / "made-up-countries.csv"

table = xc.read_table(path, ratios=["TotalDeaths/TotalCases", "TotalRecovered/TotalCases"])
print(*table.notes, sep="\n")

fit = xc.kmeans(table.values / table.values.std(axis=0), 3)
xc.plot.clusters(table, fit.labels).figure.savefig("countries.png")
