"""Each publisher's files read into a typed step, beside the checks that only that publisher has."""
