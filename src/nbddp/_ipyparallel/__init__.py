"""Everything that extends or reaches into ipyparallel: a lean controller, an engine and a client.

Commands travel to an engine on its shell channel and events come back on IOPub. They are signed pickles, since making
and parsing Jupyter's headers would cost more than running an empty cell does. Each process imports only its own part.
"""
