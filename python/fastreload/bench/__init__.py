"""`fastreload bench`: sleeps and wakes real engines each way, side by side."""
