"""Our operators in plain torch operators, for any device and for derivatives of any order."""
