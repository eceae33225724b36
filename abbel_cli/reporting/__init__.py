"""Tables, figures and the HTML page, from stored episodes alone. Imports without torch."""
