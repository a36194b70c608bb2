-- A made-up orchard. orchard.sqlite is this script's result: see "A first try" in docs/sql.md.
PRAGMA page_size = 512;

CREATE TABLE tree (id INTEGER PRIMARY KEY, fruit TEXT, field TEXT, planted INTEGER);
INSERT INTO tree VALUES
    (1, 'apple', 'north', 2004),
    (2, 'apple', 'south', 2015),
    (3, 'pear', 'north', 1998),
    (4, 'plum', 'south', 2011),
    (5, 'pear', 'south', 2019),
    (6, 'quince', 'north', 2022);

CREATE TABLE harvest (tree_id INTEGER REFERENCES tree, year INTEGER, kilos INTEGER);
INSERT INTO harvest VALUES
    (1, 2023, 80), (1, 2024, 95),
    (2, 2023, 41), (2, 2024, 38),
    (3, 2023, 64), (3, 2024, 70),
    (4, 2023, 22), (4, 2024, 30),
    (5, 2024, 9);
