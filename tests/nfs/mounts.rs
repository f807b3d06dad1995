//! A host that does not mount the export as the others do.

use crate::cluster::Cluster;

pub fn a_pool_that_one_host_mounts_otherwise_works_or_is_explained(cluster: &Cluster) -> String {
    cluster.new_pool("");
    let (me, root) = ("alice@host1", |text: &str| drop(cluster.sh("root@host3", text).ok()));
    let is_explained = |cause: &str, fix: &str| {
        cluster.sh(me, "gpudibs doctor").exits(1).prints("host3").prints(cause).prints(fix);
        cluster.sh(me, "gpudibs submit --host host3 -- witness :").exits(1).says(cause);
        cluster.accept(cluster.sh(me, "gpudibs submit -- witness :").ok().says("started on host2"));
    };
    let works = || cluster.await_status(&[cluster.submit(me, "--host host3", ":")], "completed");

    root("mount -o remount,bind,noexec /shared");
    is_explained("cannot run the helper", "noexec");
    root("mount -o remount,bind,exec /shared");

    root("mkdir /elsewhere && mount --move /shared /elsewhere");
    is_explained("does not see the pool", "at the same path as here, or link that path to it");
    root("rmdir /shared && ln -s /elsewhere /shared");
    works();

    root("rm /shared && mkdir /shared && mount --move /elsewhere /shared");
    works();
    assert_eq!(cluster.judge().ends["completed"], 4);
    String::new()
}
