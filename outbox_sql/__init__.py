"""The SQL that tieout installs in the source. This file lets the package load it as a resource."""
