// The page's state in the URL fragment. Each change adds a history entry, so Back and Forward step through the views.

const REPLACE_DELAY_MS = 100; // browsers limit how often the URL may change

class ViewHistory {
  /** Consecutive calls with the same `mergeKey`, such as the steps of one slider drag, share one history entry. */
  record(fragment, mergeKey) {
    if (location.protocol === "about:") return; // a notebook's frame has no URL
    if (mergeKey && mergeKey === this.mergeKey) {
      this.pendingFragment = fragment;
      clearTimeout(this.timer);
      this.timer = setTimeout(() => this.flush(), REPLACE_DELAY_MS);
      return;
    }
    this.flush();
    if (fragment === location.hash) return;
    this.mergeKey = mergeKey;
    history.pushState(null, "", fragment);
  }

  /** Sets the current entry to `fragment` after a navigation, and discards any pending update of the previous entry. */
  reset(fragment) {
    if (location.protocol === "about:") return;
    this.mergeKey = undefined;
    this.pendingFragment = fragment;
    this.flush();
  }

  flush() {
    if (this.pendingFragment) history.replaceState(null, "", this.pendingFragment);
    this.pendingFragment = undefined;
  }
}
