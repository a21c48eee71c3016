"""`export` and `import`, which move a run to another machine as one zip file.

`exporting` and `importing` hold the two commands. `secret_search` guards what leaves. The other modules each handle
one part of the file: the manifest, the record, the commits, and the snapshots and uncommitted files of each tree.

An archive may come from anyone. So an import checks every name, path, link and size before it changes anything, and
undoes its changes if a later step fails.
"""
