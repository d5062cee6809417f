from tests.live.feeds import predict as predict
