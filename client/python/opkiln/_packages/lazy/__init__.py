"""`opkiln install --lazy`: packages whose CUDA files are built at their first call.

At a library's link, daemon/recipes/command/deferral.cpp puts stubs in place of those files. The
package brings a folder with their sources and commands, so it needs nothing of the cache.
"""
