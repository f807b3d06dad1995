//! Passing open files to another process, over a socket.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};

/// The most that Linux passes in one message.
pub const MOST: usize = 253;
type Space = [MaybeUninit<u8>; rustix::cmsg_space!(ScmRights(MOST))];

pub fn send(socket: impl AsFd, descriptors: &[BorrowedFd]) -> io::Result<()> {
    let mut space: Space = [MaybeUninit::uninit(); _];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    attached.push(SendAncillaryMessage::ScmRights(descriptors));
    Ok(net::sendmsg(socket, &[IoSlice::new(b"\n")], &mut attached, SendFlags::NOSIGNAL).map(drop)?)
}

/// What one [`send`] has passed. The list is also empty if the socket has been closed.
pub fn receive(socket: impl AsFd) -> io::Result<Vec<OwnedFd>> {
    let mut space: Space = [MaybeUninit::uninit(); _];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    rustix::io::retry_on_intr(|| {
        net::recvmsg(&socket, &mut [IoSliceMut::new(&mut [0])], &mut attached, RecvFlags::CMSG_CLOEXEC)
    })?;
    let rights = attached.drain().filter_map(|message| {
        if let RecvAncillaryMessage::ScmRights(all) = message { Some(all) } else { None }
    });
    Ok(rights.flatten().collect())
}
