//! Accepts HTTP connections, within limits on their number and on how long a client may stall.
//!
//! hyper is driven directly, because `axum::serve` has no such limits.

use std::pin::pin;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

/// How long a client may take to send a request's headers, stay idle between requests, or leave a
/// response unread.
pub const CLIENT_TIMEOUT: Duration = Duration::from_secs(60);
/// The most bytes in a request's headers, and the most that hyper buffers for a connection.
const MAX_BUFFER: usize = 64 << 10;
/// The pause after a failure to accept, which usually means that file descriptors have run out.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Serves up to `limit` connections at once, until `stop` completes. Returns the connections that
/// are still open, each of which closes after its current response.
pub async fn accept(
    listener: TcpListener,
    router: Router,
    limit: usize,
    stop: impl Future<Output = ()>,
) -> JoinSet<()> {
    let (_serving, stopped) = watch::channel(());
    let (mut open, mut stop) = (JoinSet::new(), pin!(stop));
    loop {
        tokio::select! {
            () = &mut stop => return open,
            Some(_) = open.join_next() => {}
            accepted = listener.accept(), if open.len() < limit => match accepted {
                Ok((stream, _)) => drop(open.spawn(serve(stream, router.clone(), stopped.clone()))),
                Err(_) => tokio::time::sleep(ACCEPT_RETRY).await,
            },
        }
    }
}

async fn serve(stream: TcpStream, router: Router, mut stopped: watch::Receiver<()>) {
    // Each token is sent at once. A socket that refuses an option still works.
    let _ = stream.set_nodelay(true);
    #[cfg(target_os = "linux")]
    let _ = socket2::SockRef::from(&stream).set_tcp_user_timeout(Some(CLIENT_TIMEOUT));
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(CLIENT_TIMEOUT)
        .max_buf_size(MAX_BUFFER)
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(router));
    let mut connection = pin!(connection);
    // A connection's error concerns only its client. When a client leaves, hyper drops its handler.
    tokio::select! {
        _ = connection.as_mut() => return,
        _ = stopped.changed() => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
}
