"""The built-in decoder's feature functions. Each class validates, loads and scores one feature type of moses.ini."""
