"""Gets the files of a chat's images, from the request, a URL or a folder, and reads their headers."""
