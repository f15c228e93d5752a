"""Reading and writing moses.ini."""
