//! All that a login shell is ever given to run. No user's text goes into any of it.

use gpudibs_locks::{Holder, ProcessId};

/// The start of a line that says hello, with the host's processor type. Linux has the file from 6.1, which spares a program.
macro_rules! after_hello {
    ($($rest:expr),*) => {
        concat!(
            r#"exec sh -c 'read -r a 2>/dev/null </proc/sys/kernel/arch || a=$(uname -m); echo; echo gpudibs-says-hello $a; "#,
            $($rest),*
        )
    };
}

/// What a login shell is given to start the helper. It means the same to bash, fish and tcsh, and it
/// reads the helper's path only after it has said hello, when start-up files can no longer eat it.
/// Listing each parent makes NFS forget that a new helper was missing.
pub const BOOTSTRAP: &str = after_hello!(
    r#"IFS= read -r h || exit; "#,
    r#"[ -O "$h" ] || for d in "${h%/*/*/*/*/*}" "${h%/*/*/*/*}" "${h%/*/*/*}" "${h%/*/*}" "${h%/*}"; do : "$d"/*; done; "#,
    r#"[ -e "$h" ] || exit 97; [ -O "$h" ] || exit 98; exec "$h" serve'"#
);

/// A line for any login shell that sends TERM to these supervisors, without the helper, and so without
/// the shared disk. Only numbers go into it, and a pid counts only with its boot and its start time.
pub fn terminate_line(holders: &[Holder]) -> String {
    let word = |holder: &Holder| {
        let (boot, ProcessId { pid, start_time }) = (&holder.machine.boot_id, holder.supervisor);
        let is_plain = pid > 1 && boot.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
        is_plain.then_some(format!(" {pid}:{}:{boot}", start_time?))
    };
    let line = concat!(
        r#"exec sh -c 'read -r b </proc/sys/kernel/random/boot_id; for j; do p=${j%%:*}; "#,
        r#"read -r s </proc/$p/stat && set -- ${s##*) } && [ "$j" = "$p:${20}:$b" ] && kill $p && kill -CONT $p; done' sh"#,
    );
    holders.iter().filter_map(word).fold(line.into(), |line, word| line + &word)
}

pub const HELLO: &[u8] = b"gpudibs-says-hello";
/// The exit codes of [`BOOTSTRAP`].
pub const HELPER_MISSING: i32 = 97;
pub const HELPER_NOT_MINE: i32 = 98;

macro_rules! in_remote_root {
    ($($rest:literal),*) => {
        after_hello!(r#"IFS= read -r r && read -r n || exit; cd; d=$r/$USER; "#, $($rest),*)
    };
}

/// For a host without the shared disk. It reads the remote root and the helper's name.
pub const BOOTSTRAP_UNSHARED: &str = in_remote_root!(
    r#"[ -e "$d/bin/$n" ] || exit 97; [ -O "$d" ] && [ -O "$d/bin/$n" ] || exit 98; exec "$d/bin/$n" serve'"#
);

/// Installs the helper on a host without the shared disk. It reads what [`BOOTSTRAP_UNSHARED`] reads, then the helper's
/// size, then the helper, which gets its name only once it has been seen to run. A root outside the home
/// folder is made open to all, as /tmp is.
pub const INSTALL: &str = in_remote_root!(
    r#"read -r s; umask 022; "#,
    r#"[ -d "$r" ] || { mkdir -p "$r" && case $r in /*) chmod 1777 "$r";; esac; } || exit; "#,
    r#"umask 077; mkdir -p "$d/bin" || exit; [ -O "$d" ] || exit 98; cd "$d/bin" || exit; t=./.new-$$; "#,
    r#"head -c "$s" >$t && [ $(wc -c <$t) = "$s" ] && chmod 700 $t && sync $t || { rm -f $t; exit 1; }; "#,
    r#"$t --version || { rm -f $t; exit 95; }; mv -f $t "$n"'"#
);

/// The exit code of [`INSTALL`] for a helper that the host cannot run.
pub const DOES_NOT_RUN: i32 = 95;
