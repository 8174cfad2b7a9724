-- What keeps a pipeline from harming its two databases.
set local search_path = :"schema";
