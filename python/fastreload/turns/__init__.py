"""How servers and jobs share devices. They meet in one folder, and need no daemon."""
