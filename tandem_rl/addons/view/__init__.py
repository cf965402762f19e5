"""tandem-view: a run as one page, from its curves down to its tokens. It only reads run folders."""
