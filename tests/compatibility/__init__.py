"""Programs written against the release keep working, and the data that it stored keeps opening."""
