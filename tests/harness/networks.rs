//! Hosts that each have a network namespace, a host name and an sshd of their own, joined by a bridge. Needs root.

use nix::sched::{CloneFlags, unshare};

use super::Lab;

/// As on Debian, the host's name leads to 127.0.1.1. Its first interface is like Docker's bridge, the same on every host.
const BOOT: &str = r#"#!/bin/bash -e
name=$1 number=$2 outside=$3
hostname $name
printf '127.0.0.1 localhost\n127.0.1.1 %s\n' $name >$LAB/ssh/$name.hosts
mount --bind $LAB/ssh/$name.hosts /etc/hosts
ip link set lo up
ip link add docker0 type veth peer name container
ip address add 172.17.0.1/16 dev docker0
ip link add eth0 type veth peer name to-$name netns $outside
ip address add 10.9.0.$number/24 dev eth0
for link in docker0 container eth0; do ip link set $link up; done
nsenter --net=$outside ip link set to-$name master bridge0 up
exec "${@:4}"
"#;

impl Lab {
    /// The hosts have the addresses 10.9.0.1 and up, in the order of `hosts.txt`. Only ssh knows their names.
    pub fn in_own_networks(self) -> Lab {
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        self.shell("ip link set lo up; ip link add bridge0 type bridge; ip address add 10.9.0.100/24 dev bridge0; ip link set bridge0 up").ok();
        let (mut lab, mut aliases) = (self.over_ssh(""), String::new());
        let boot = lab.write("ssh/boot", BOOT).display().to_string();
        let outside = format!("/proc/{}/ns/net", nix::unistd::gettid());
        for (name, number) in lab.read("pool/hosts.txt").lines().zip(1..) {
            let through =
                ["unshare", "--net", "--uts", "--mount", &boot, name, &format!("{number}"), &outside];
            lab.start_sshd(name, &format!("ListenAddress 10.9.0.{number}:22"), &through);
            aliases += &format!("Host {name}\nHostName 10.9.0.{number}\nPort 22\n");
        }
        lab.configure_ssh(&aliases);
        lab
    }
}
