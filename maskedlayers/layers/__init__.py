"""The layers, a file for each family. Import them from `maskedlayers`."""
