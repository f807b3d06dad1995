//! A snapshot's own `.git`: the checkout's HEAD, index and refs as they are now, over the original's objects.
//! Whatever a job does with git then stays in its copy.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use gpudibs_jobs::git;
use gpudibs_pool::WithPath;

use crate::failure::Result;

/// Later values win. A copy has other inode numbers and change times, which must not make git read every file.
const SETTINGS: &str = "\n[core]\n\tbare = false\n\tcheckStat = minimal\n\ttrustctime = false\n\tfsmonitor = false\n\tuntrackedCache = false\n[gc]\n\tauto = 0\n";

/// Does nothing if git is not installed, or does not take the folder for a checkout.
pub fn copy(checkout: &Path, root: &Path) -> Result<()> {
    let Some(said) = git::output(checkout, &["rev-parse", "--git-dir", "--git-common-dir"]) else {
        return Ok(());
    };
    let folders =
        Vec::from_iter(said.split(|&byte| byte == b'\n').map(|line| checkout.join(OsStr::from_bytes(line))));
    // A linked worktree has an index of its own, and shares the rest.
    let [own, common, ..] = &folders[..] else { return Ok(()) };
    let branch = git::line(checkout, &["symbolic-ref", "HEAD"]).map(|name| format!("ref: {name}"));
    let head = branch.or_else(|| git::commit(checkout)).unwrap_or_default();
    let refs =
        git::output(checkout, &["for-each-ref", "--format=%(objectname) %(refname)"]).unwrap_or_default();

    let to = root.join(".git");
    let write = || {
        ["objects/info", "refs", "info"].iter().try_for_each(|name| fs::create_dir_all(to.join(name)))?;
        fs::write(
            to.join("objects/info/alternates"),
            [common.join("objects").as_os_str().as_bytes(), b"\n"].concat(),
        )?;
        fs::write(to.join("HEAD"), format!("{head}\n"))?;
        fs::write(to.join("packed-refs"), refs)?;
        fs::write(to.join("config"), [fs::read(common.join("config"))?, SETTINGS.into()].concat())?;
        fs::write(
            to.join("info/exclude"),
            [fs::read(common.join("info/exclude")).unwrap_or_default(), links_in(root)?].concat(),
        )?;
        for entry in fs::read_dir(own)?.flatten() {
            let name = entry.file_name();
            if name == "index" || name == "shallow" || name.as_bytes().starts_with(b"sharedindex.") {
                fs::copy(entry.path(), to.join(name))?;
            }
        }
        if common.join("lfs").exists() {
            std::os::unix::fs::symlink(common.join("lfs"), to.join("lfs"))
        } else {
            Ok(())
        }
    };
    write().with_path("write", &to)?;
    for key in ["core.worktree", "extensions.refStorage"] {
        // git fails if the key is not set, which is as good.
        git::output(
            Path::new("/"),
            &[
                OsStr::new("config"),
                "--file".as_ref(),
                to.join("config").as_ref(),
                "--unset-all".as_ref(),
                key.as_ref(),
            ],
        );
    }
    Ok(())
}

/// A pattern such as `data/` does not match the link that stands for that folder.
fn links_in(root: &Path) -> std::io::Result<Vec<u8>> {
    let links =
        fs::read_dir(root)?.flatten().filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink()));
    Ok(links.flat_map(|entry| [b"\n/", entry.file_name().as_bytes(), b"\n"].concat()).collect())
}
