"""`explain()`: its data, its estimate and its text. Only this folder reads the regions' records."""
