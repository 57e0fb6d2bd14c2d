from te_rtc.cli import main

main()
