"""Plot a dendrogram of fictional diners, by the Jaccard distance between their sets of dishes."""

import xpcluster as xc

dishes_by_diner = {
    "Table 1, window": {"ramen", "gyoza", "sushi", "udon"},
    "Table 1, aisle": {"ramen", "gyoza", "curry", "udon"},
    "Table 2, window": {"pizza", "lasagne", "risotto"},
    "Table 2, aisle": {"tacos", "chilli", "burrito", "curry"},
    "Table 3, window": {"sushi", "udon", "tempura"},
    "Table 3, aisle": {"pizza", "lasagne", "gnocchi", "tacos"},
    "Table 4, window": {"tacos", "burrito", "nachos"},
    "Table 4, aisle": {"risotto", "gnocchi", "pizza", "lasagne"},
    "Counter": {"chilli", "nachos", "burrito", "tacos", "pizza"},
}

tree = xc.linkage(list(dishes_by_diner.values()), "average", metric="jaccard")
xc.plot.dendrogram(tree, 3, names=dishes_by_diner).figure.savefig("favorite_dishes.png")
