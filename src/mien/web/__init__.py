"""The local web server for reviewing results and previewing live sessions."""
