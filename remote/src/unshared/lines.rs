//! What the login shell of a host without the shared disk is given. Like [`crate::protocol::BOOTSTRAP`],
//! each line means the same to any shell, and says hello before it reads the remote root and the helper's name.

macro_rules! after_hello {
    ($($rest:literal),*) => {
        concat!(
            r#"exec sh -c 'echo; echo gpudibs-says-hello; IFS= read -r r && read -r n || exit; cd; d=$r/$USER; "#,
            $($rest),*
        )
    };
}

pub const BOOTSTRAP: &str = after_hello!(
    r#"[ -e "$d/bin/$n" ] || exit 97; [ -O "$d" ] && [ -O "$d/bin/$n" ] || exit 98; exec "$d/bin/$n" serve'"#
);

/// Goes on to read the helper's processor and size, and then the helper, which gets its name only once it has
/// been seen to run. A root outside the home folder is made open to all, as /tmp is.
pub const INSTALL: &str = after_hello!(
    r#"read -r a s; [ "$(uname -m)" = "$a" ] || { uname -m >&2; exit 96; }; umask 022; "#,
    r#"[ -d "$r" ] || { mkdir -p "$r" && case $r in /*) chmod 1777 "$r";; esac; } || exit; "#,
    r#"umask 077; mkdir -p "$d/bin" || exit; [ -O "$d" ] || exit 98; cd "$d/bin" || exit; t=./.new-$$; "#,
    r#"head -c "$s" >$t && [ $(wc -c <$t) = "$s" ] && chmod 700 $t && sync $t || { rm -f $t; exit 1; }; "#,
    r#"$t --version || { rm -f $t; exit 95; }; mv -f $t "$n"'"#
);

/// The exit codes of [`INSTALL`].
pub const DOES_NOT_RUN: i32 = 95;
pub const OTHER_PROCESSOR: i32 = 96;
