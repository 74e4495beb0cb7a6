"""For --worker-extension-cls."""


class Extension:
    def load_in_its_own_way(self):
        """The backend hears nothing of what it does."""
