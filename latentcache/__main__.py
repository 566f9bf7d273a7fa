from latentcache.cli import main

main()
