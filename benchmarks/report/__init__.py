"""How the figures are shown. These modules read only a results file, and need no GPU or torch.

results.py  the JSON file of raw figures
scoring.py  the ratios and means
tables.py   text and Markdown tables
plot.py     bar charts and scaling curves
"""
