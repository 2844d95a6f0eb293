// Remembers what was loaded last, within a bound.

/** @template Value */
export class RecentCache {
  /** @type {Map<string, Promise<Value>>} In the order of their last use. */
  #loads = new Map();

  constructor(/** @type {number} */ capacity) {
    this.capacity = capacity;
  }

  /** The value under the key, which `load` is asked for only if it is not here. A failure is not remembered. */
  get(/** @type {string} */ key, /** @type {() => Promise<Value>} */ load) {
    let loading = this.#loads.get(key);
    if (!loading) {
      loading = load();
      loading.catch(() => this.#loads.delete(key));
    }
    this.#loads.delete(key);
    this.#loads.set(key, loading);
    if (this.#loads.size > this.capacity) this.#loads.delete(this.#loads.keys().next().value);
    return loading;
  }
}
