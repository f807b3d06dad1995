//! Reading many files at once, since on a network each read is a wait.

use std::thread;

const MOST_THREADS: usize = 8;
const LEAST_SHARE: usize = 32;

/// `work` for each item, in their order.
pub fn parallel_map<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let do_share = |share: &[T]| share.iter().map(&work).collect::<Vec<R>>();
    let mut shares = items.chunks(items.len().div_ceil(MOST_THREADS).max(LEAST_SHARE));
    let own = shares.next().unwrap_or_default();
    thread::scope(|scope| {
        let helpers: Vec<_> = shares
            .map(|share| (share, thread::Builder::new().spawn_scoped(scope, || do_share(share))))
            .collect();
        let mut results = do_share(own);
        for (share, helper) in helpers {
            results
                .extend(helper.ok().and_then(|helper| helper.join().ok()).unwrap_or_else(|| do_share(share)));
        }
        results
    })
}
